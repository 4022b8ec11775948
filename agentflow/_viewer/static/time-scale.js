// Time as a share of the timeline's width. Long pauses are folded, or a night's wait would hide a minute's work.

const FOLDED_SHARE = 0.12;
const STEPS = [0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600];

export function timeScale({ start, end, pauses }) {
  const length = (span) => span.end - span.start;
  const total = (spans) => spans.reduce((sum, span) => sum + length(span), 0);
  const idle = pauses.map((pause) => ({ start: pause.start, end: pause.end ?? end }));
  const busy = Math.max(end - start - total(idle), 0.001);
  const kept = (busy * FOLDED_SHARE) / Math.max(1, idle.length / 3);
  const folds = idle.filter((span) => length(span) > kept);
  const unfolded = Math.max(end - start - total(folds), 0.001);
  const width = unfolded + folds.length * kept;

  function at(time) {
    let place = time - start;
    for (const fold of folds) {
      const passed = Math.min(Math.max(time - fold.start, 0), length(fold));
      place -= passed * (1 - kept / length(fold));
    }
    return Math.min(Math.max(place / width, 0), 1);
  }

  /** They count the time outside the folds. */
  function ticks(most) {
    const step = STEPS.find((size) => width / size <= most) ?? Math.ceil(width / most / 3600) * 3600;
    return Array.from({ length: Math.ceil(unfolded / step) }, (_, number) => {
      const seconds = number * step;
      const time = folds.reduce((moment, fold) => moment + (fold.start < moment ? length(fold) : 0), start + seconds);
      return { seconds, place: at(time) };
    });
  }

  return { at, ticks, folds };
}
