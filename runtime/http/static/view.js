// The few ways in which the other modules touch the document. Text only ever goes in as text.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

/** Whether the package `sees`, `generates`, `thinks` or is `random`. */
export const packageIs = (trait) => document.documentElement.dataset.package.split(" ").includes(trait);

/** Leaves equal text alone, or a screen reader would announce it again at every frame. */
export function show(element, text = "") {
  if (element.textContent !== text) element.textContent = text;
}

export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

export const perSecond = (rate) => rate.toFixed(rate < 1 ? 2 : rate < 100 ? 1 : 0);

export const percent = (share) => `${(100 * share).toFixed(1)}%`;
