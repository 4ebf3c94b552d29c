"""Each of NeMo's algorithms against Model Optimizer's, with the same scheme and the same calibration tokens."""

import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.quantization.judge import Judge, judging_parser, load
from unmoor.checkpoint import open_checkpoint
from unmoor.quantize.documents import read_documents
from unmoor.quantize.pipeline import quantize
from unmoor.quantize.samples import cut_samples
from unmoor.quantize.settings import ALGORITHMS, Recipe


def main():
    parser = judging_parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--group", type=int, default=64, help="for AWQ; it must divide the model's widths")
    parser.add_argument("--algorithm", action="append", choices=ALGORITHMS.keys() - {"int4"})
    parser.add_argument("--peer", type=Path, help="a Python that has nvidia-modelopt and transformers")
    args = parser.parse_args()
    source, algorithms = f"hf:{args.model}", args.algorithm or [name for name in ALGORITHMS if name != "int4"]
    data = {"calibration": args.calibration, "samples": args.samples}
    with tempfile.TemporaryDirectory() as folder:
        if args.peer:
            tokenizer, file = open_checkpoint(source).load_tokenizer(), Path(folder, "samples.json")
            file.write_text(json.dumps(cut_samples(read_documents(args.calibration), tokenizer, Recipe(**data))[0]))
            flags = [f"--model={args.model}", f"--windows={args.windows}", f"--group={args.group}", f"--samples={file}"]
            flags += [f"--text={text}" for text in args.text]
            subprocess.run([args.peer, "-m", "benchmarks.quantization.peer", *flags, *algorithms], check=True)
        judge = Judge(args.model, args.text, args.windows)
        for algorithm in algorithms:
            group = args.group if ALGORITHMS[algorithm].scales == "group" else None
            quantize(source, out := Path(folder, algorithm), Recipe(algorithm=algorithm, group=group, **data))
            judge.report(f"Unmoor {algorithm}", load(out))


main()
