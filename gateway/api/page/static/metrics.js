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

  /** The upper edge of the histogram's bucket that holds this quantile. */
  quantile(name, labels, share) {
    const buckets = this.all(`${name}_bucket`, labels);
    const bucket = buckets.find(({ value }) => value >= share * buckets.at(-1).value);
    return Number(bucket?.labels.le.replace("Inf", "Infinity"));
  }
}
