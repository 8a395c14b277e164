// Asks the questions: once about a picture, and again and again about the webcam.

import { reach, request, sleep } from "./api.js";
import { current, isLive, nextFrame } from "./picture.js";
import { eraseAnswers, markStale, readQuestions, showAnswer } from "./questions.js";
import { byId, duration, perSecond, show } from "./view.js";

const RETRY_MS = 2000;
const RATE_WINDOW_MS = 3000;
const [problem, status] = ["questions-problem", "questions-status"].map(byId);

let running = null;

/** Drops whatever is under way, and starts over. */
export async function ask() {
  running?.abort();
  const { signal } = (running = new AbortController());
  show(problem);
  show(byId("rate"), "–");
  markStale();
  try {
    await (isLive() ? watch(signal) : decide(signal));
  } catch (error) {
    if (!signal.aborted) show(problem, error.message);
  }
  if (signal.aborted) return;
  running = null;
  show(status);
}

/** The webcam's loop reads the questions at each frame, so an edit need only wake one that has stopped. */
export function edited() {
  if (isLive() && !running) ask();
}

export function reset() {
  running?.abort();
  running = null;
  eraseAnswers();
  for (const element of [problem, status]) show(element);
  for (const id of ["latency", "rate", "tokens"]) show(byId(id), "–");
}

/** One frame at a time: a second would only grow old in the server's queue. */
async function watch(signal) {
  let times = [];
  for (;;) {
    try {
      await decide(signal);
      const now = performance.now();
      times = [...times.filter((time, n) => now - time < RATE_WINDOW_MS || n === times.length - 1), now];
      if (times.length > 1) show(byId("rate"), `${perSecond((1000 * (times.length - 1)) / (now - times[0]))} fps`);
    } catch (error) {
      signal.throwIfAborted();
      times = [];
      markStale();
      show(byId("rate"), "–");
      if (!error.passing) throw error;
      show(problem, error.message);
      await sleep(RETRY_MS, signal);
    }
    await nextFrame();
    signal.throwIfAborted();
  }
}

async function decide(signal) {
  let questions, context;
  const makeBody = async () => {
    [questions, context] = [readQuestions(), byId("context").value.trim()];
    if (!questions.length) throw new Error("Type a question, with two or more choices.");
    const picture = await current();
    const content = [context && { type: "input_text", text: context }, picture && { type: "input_image", image_url: picture }];
    return {
      input: context || picture ? [{ role: "user", content: content.filter(Boolean) }] : "",
      questions: questions.map(({ text, choices }) => ({
        type: "choice",
        instructions: text,
        choices: choices.map((value) => ({ value })),
      })),
    };
  };
  const onWait = (wait) => show(status, wait || (isLive() ? "Watching the webcam" : "Asking…"));
  const { response, sent } = await request("v1/decisions", makeBody, { signal, onWait });
  const { answers, usage } = await reach(response.json(), signal);
  signal.throwIfAborted();
  show(byId("latency"), duration(performance.now() - sent));
  show(byId("tokens"), usage.input_tokens.toLocaleString("en"));
  show(problem);
  questions.forEach((question, n) => showAnswer(question, answers[n]));
  if (context !== byId("context").value.trim()) markStale();
  show(byId("spoken"), questions.map(({ text }, n) => `${text} ${answers[n].choice}.`).join(" "));
}
