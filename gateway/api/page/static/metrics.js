// Reads Prometheus's text format.

export class Metrics {
  constructor(text) {
    this.samples = [...text.matchAll(/^(\w+)(?:\{(.*)\})? (\S+)$/gm)].map(([, name, labels = "", value]) => ({
      name,
      labels: Object.fromEntries([...labels.matchAll(/(\w+)="((?:\\.|[^"\\])*)"/g)].map((pair) => pair.slice(1))),
      value: Number(value),
    }));
  }

  all(name, labels = {}) {
    const fits = (sample) => Object.entries(labels).every(([label, value]) => sample.labels[label] === value);
    return this.samples.filter((sample) => sample.name === name && fits(sample));
  }

  sum(name, labels) {
    return this.all(name, labels).reduce((total, sample) => total + sample.value, 0);
  }

  /** `[label's value, samples' values put together]` pairs. A front has each series once for each shard. */
  by(name, label, labels = {}, together = (one, other) => one + other) {
    const values = new Map();
    for (const sample of this.all(name, labels)) {
      const key = sample.labels[label];
      values.set(key, values.has(key) ? together(values.get(key), sample.value) : sample.value);
    }
    return [...values];
  }

  /** The upper edge of the histogram's bucket that holds this quantile. */
  quantile(name, labels, share) {
    const buckets = this.by(`${name}_bucket`, "le", labels);
    const bucket = buckets.find(([, count]) => count >= share * buckets.at(-1)[1]);
    return Number(bucket?.[0].replace("Inf", "Infinity"));
  }
}
