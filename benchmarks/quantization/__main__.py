"""Each of NeMo's algorithms against Model Optimizer and llm-compressor, with the same scheme and calibration tokens."""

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

NEMOS_ALGORITHMS = [name for name in ALGORITHMS if name != "int4"]


def main():
    parser = judging_parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--group", type=int, default=64, help="for AWQ; it must divide the model's widths")
    parser.add_argument("--algorithm", action="append", choices=NEMOS_ALGORITHMS)
    parser.add_argument("--peers", type=Path, help="a Python that has nvidia-modelopt and llmcompressor")
    args = parser.parse_args()
    source, data = f"hf:{args.model}", {"calibration": args.calibration, "samples": args.samples}
    judge, tokenizer = Judge(args.model, args.text, args.windows), open_checkpoint(source).load_tokenizer()
    samples, _ = cut_samples(read_documents(args.calibration), tokenizer, Recipe(**data))
    for algorithm in args.algorithm or NEMOS_ALGORITHMS:
        with tempfile.TemporaryDirectory() as folder:
            group = args.group if ALGORITHMS[algorithm].scales == "group" else None
            quantize(source, out := Path(folder, "unmoor"), Recipe(algorithm=algorithm, group=group, **data))
            judge.report(f"Unmoor {algorithm}", load(out))
            if args.peers:
                report_peers(args, algorithm, samples, judge, Path(folder))


def report_peers(args, algorithm, samples, judge, folder):
    (file := folder / "samples.json").write_text(json.dumps(samples))

    def run(peer, *own):
        shared = [algorithm, f"--model={args.model}", f"--group={args.group}", f"--samples={file}"]
        subprocess.run([args.peers, "-m", f"benchmarks.quantization.{peer}", *shared, *own], check=True)

    run("optimizer", f"--windows={args.windows}", *(f"--text={text}" for text in args.text))
    run("compressor", written := folder / "compressor")
    for out in sorted(written.iterdir()):
        judge.report(f"llm-compressor {algorithm}, {out.name}", load(out))


main()
