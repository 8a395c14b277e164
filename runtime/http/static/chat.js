// A streamed conversation about the picture, for a package that generates.

import { chunks, request } from "./api.js";
import { current } from "./picture.js";
import { byId, duration, fromTemplate, perSecond, show } from "./view.js";

const [log, field, button, problem, status] = ["log", "message", "send", "chat-problem", "chat-status"].map(byId);

let conversation = null;
let running = null;

export function setUpChat() {
  byId("chat").onsubmit = (event) => {
    event.preventDefault();
    if (running) running.abort();
    else send();
  };
  field.onkeydown = (event) => {
    // Safari ends a composition, as of Korean or Japanese, before it tells of the Enter that did so.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    if (!running) send();
  };
  byId("chat").onkeydown = (event) => event.key === "Escape" && running?.abort();
  byId("forget").onclick = () => {
    running?.abort();
    forget();
    field.focus();
  };
}

function forget() {
  conversation = null;
  log.replaceChildren();
  show(problem);
  byId("forget").hidden = true;
}

async function send() {
  const text = field.value.trim();
  if (!text) return;
  const { signal } = (running = new AbortController());
  field.value = "";
  show(button, "Stop");
  show(problem);

  const [picture, context] = [await current(), byId("context").value.trim()];
  if (conversation?.picture !== picture || conversation.context !== context) forget();
  const { messages } = (conversation ??= { picture, context, messages: [] });
  const said = { role: "user", content: messages.length ? text : opening(context, picture, text) };
  const turn = log.appendChild(fromTemplate("turn-template"));
  const part = (name) => turn.querySelector(`.${name}`);
  show(part("said"), text);
  turn.setAttribute("aria-busy", true);
  log.scrollTop = log.scrollHeight;
  try {
    await stream([...messages, said], part, signal);
  } catch (error) {
    if (signal.aborted) part("note").prepend("Stopped. ");
    else show(problem, error.message);
  }
  turn.setAttribute("aria-busy", false);
  if (part("reply").textContent) {
    messages.push(said, { role: "assistant", content: part("reply").textContent });
  } else if (problem.textContent && part("thinking").hidden) {
    turn.remove(); // Nothing came, so the message goes back to be sent again.
    field.value ||= text;
  }
  running = null;
  byId("forget").hidden = !log.children.length;
  show(button, "Send");
  show(status);
}

function opening(context, picture, text) {
  if (!picture) return context ? `${context}\n${text}` : text;
  const parts = [{ type: "image_url", image_url: { url: picture } }, { type: "text", text }];
  return context ? [{ type: "text", text: context }, ...parts] : parts;
}

async function stream(messages, part, signal) {
  const body = {
    messages,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
    ...(!byId("think").checked && { reasoning_effort: "none" }),
  };
  const { response, sent } = await request("v1/chat/completions", () => body, { signal, onWait: (wait) => show(status, wait) });
  const [thinking, thought, reply] = [part("thinking"), new Text(), new Text()];
  thinking.lastElementChild.append(thought);
  part("reply").append(reply);
  let first, following, ending = "";
  for await (const { choices: [choice], usage } of chunks(response, signal)) {
    const now = performance.now();
    first ??= now;
    if (following === undefined) {
      // Once a frame, since measuring lays the page out. A reader who has scrolled up is left there.
      following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      requestAnimationFrame(() => {
        if (following) log.scrollTop = log.scrollHeight;
        following = undefined;
      });
    }
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (reasoning) {
      if (thinking.hidden) [thinking.hidden, thinking.open] = [false, true];
      thought.appendData(reasoning);
    }
    if (content?.trim() && !reply.length) thinking.open = false;
    if (content) reply.appendData(reply.length ? content : content.trimStart());
    if (choice?.finish_reason === "length") ending = "Cut off at the end of the package's context. ";
    const count = usage.completion_tokens;
    const rate = count > 1 && now > first ? ` · ${perSecond((1000 * (count - 1)) / (now - first))} a second` : "";
    show(part("note"), `${ending}${count} token${count === 1 ? "" : "s"} · first after ${duration(first - sent)}${rate}`);
  }
}
