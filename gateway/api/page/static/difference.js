// Which items of two short windows differ.

/**
 * For each of the two lists, whether each item is outside their longest common subsequence.
 *
 *     a b X c d e      X differs
 *     a b Y Y c d      both Ys differ
 *
 * The e is not marked: the other window merely ends before it.
 */
export function differing(one, other) {
  const common = Array.from({ length: one.length + 1 }, () => new Uint16Array(other.length + 1));
  for (let i = one.length - 1; i >= 0; i--) {
    for (let j = other.length - 1; j >= 0; j--) {
      common[i][j] = one[i] === other[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  const marks = [one.map(() => true), other.map(() => true)];
  let [i, j] = [0, 0];
  while (common[i][j]) {
    if (one[i] === other[j]) marks[0][i++] = marks[1][j++] = false;
    else if (common[i + 1][j] >= common[i][j + 1]) i++;
    else j++;
  }
  const foundEarlier = i + j > 2 * common[0][0];
  if (foundEarlier && (i === one.length || j === other.length)) return [marks[0].fill(false, i), marks[1].fill(false, j)];
  return marks;
}
