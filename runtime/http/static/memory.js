// What this tab keeps across a reload. A browser may forbid storage, and then it keeps nothing.

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`stillframe-${name}`));
  } catch {
    return null;
  }
}

export function remember(name, value) {
  try {
    sessionStorage.setItem(`stillframe-${name}`, JSON.stringify(value));
  } catch {
    // It lasts until the reload.
  }
}
