// Live plots of one model's load.

const SPAN_SECONDS = 60;

function plot(id, caption, points, leastTop, format = Math.round) {
  const figure = document.getElementById(id);
  const top = Math.max(leastTop, ...points.map(([, value]) => value));
  const place = ([age, value]) => `${100 - (100 * age) / SPAN_SECONDS},${96 - (88 * value) / top}`;
  const line = points.map(place).join(" ");
  figure.dataset.top = format(top);
  figure.querySelector("span").textContent = caption;
  figure.querySelector("polyline").setAttribute("points", line);
  figure.querySelector("polygon").setAttribute("points", line && `${place([points[0][0], 0])} ${line} ${place([0, 0])}`);
}

const percent = (share) => `${(100 * share).toFixed(1)}%`;
let samples = [];

export function plotLoad(model) {
  const time = performance.now() / 1000;
  samples = samples.filter((sample) => sample.name === model.name && time - sample.time <= SPAN_SECONDS);
  const previous = samples.at(-1);
  const rate = previous ? Math.max(0, model.generated_tokens - previous.generated_tokens) / (time - previous.time) : 0;
  samples.push({ ...model, time, rate });

  const series = (read) => samples.map((sample) => [time - sample.time, read(sample)]);
  plot("throughput", `${Math.round(rate)} tokens/s`, series((sample) => sample.rate), 10);
  plot("queue", `${model.running} running, ${model.waiting} waiting`, series((sample) => sample.running + sample.waiting), 4);
  plot("cache", `${percent(model.cache_use)} used`, series((sample) => sample.cache_use), 0.01, percent);
}
