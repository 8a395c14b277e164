// Joins the parts of the page.

import { request } from "./api.js";
import { setUpChat } from "./chat.js";
import { ask, edited, reset } from "./deciding.js";
import { current, isLive, setUpPicture } from "./picture.js";
import { markStale, setUpQuestions } from "./questions.js";
import { byId, packageIs, show } from "./view.js";

async function nameModel() {
  try {
    const { response } = await request("v1/models");
    const [{ id }] = (await response.json()).data;
    show(byId("model"), id);
    show(byId("server-problem"));
    document.title = `${id} · Stillframe`;
  } catch (error) {
    show(byId("server-problem"), error.message);
  }
}

setUpQuestions(edited);
setUpPicture(async () => {
  reset();
  if (isLive() || (await current())) ask();
});
setUpChat();
byId("questions").onsubmit = (event) => {
  event.preventDefault();
  ask();
};
byId("context-box").open = !packageIs("sees");
byId("context").oninput = () => {
  markStale();
  edited();
};
addEventListener("keychange", nameModel);
nameModel();
