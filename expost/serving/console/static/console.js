// Shortcuts, local times, the verdict form's modes, and the claim on an open review.

const CLAIM_INTERVAL_MS = 30_000;
// A forgotten tab stops renewing its claim after this long without input.
const CLAIM_IDLE_MS = 15 * 60_000;
const SHORTCUTS_OFF_KEY = "expost-shortcuts-off";
const TEXT_FIELDS = "textarea, input:not([type=checkbox])";

const verdictForm = document.querySelector("#verdict");
const shortcutsDialog = document.querySelector("#shortcuts");
const shortcutsEnabled = document.querySelector("#shortcuts-enabled");
let lastInputTime = Date.now();

function findVisible(root, selector) {
  return [...root.querySelectorAll(selector)].find((element) => element.offsetParent !== null);
}

function localizeTimes() {
  const options = { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
  const format = new Intl.DateTimeFormat(undefined, options);
  for (const element of document.querySelectorAll("time")) {
    const date = new Date(element.dateTime);
    element.title = date.toLocaleString();
    if (!("relative" in element.dataset)) element.textContent = format.format(date);
  }
}

function setMode(mode) {
  const previousMode = verdictForm.dataset.mode;
  verdictForm.dataset.mode = mode;
  const selector = mode === "choose" ? `[data-open="${previousMode}"]` : "textarea, input";
  findVisible(verdictForm, selector)?.focus();
}

async function renewClaim() {
  if (Date.now() - lastInputTime > CLAIM_IDLE_MS) return;
  const body = new URLSearchParams({ csrf_token: verdictForm.elements.csrf_token.value });
  let warning = "The service can’t be reached. Keep this page open, so that your text isn’t lost.";
  try {
    const response = await fetch(verdictForm.dataset.claimUrl, { method: "POST", body });
    if (response.ok) ({ warning } = await response.json());
    else if (response.status < 500) warning = "This page is out of date. Copy your text and reload.";
  } catch {
    // The default warning applies.
  }
  const notice = document.querySelector("#claim-warning");
  notice.textContent = warning;
  notice.hidden = !warning;
}

function moveListFocus(step) {
  const links = [...document.querySelectorAll(".review-list a")];
  links[Math.max(0, links.indexOf(document.activeElement) + step)]?.focus();
}

function handleKey(event) {
  if (shortcutsDialog.open || event.isComposing) return;
  const hasModifier = event.ctrlKey || event.metaKey;
  if (event.key === "Escape") {
    event.target.blur();
    if (verdictForm) setMode("choose");
  } else if (event.key === "Enter" && event.target.form?.querySelector("[data-submit]")) {
    // On a checkbox, the default would press the form's first button, which approves.
    if (hasModifier || event.target.matches("input")) {
      event.preventDefault();
      findVisible(event.target.form, "[data-submit]").click();
    }
  } else if (!hasModifier && !event.altKey && !event.target.matches(TEXT_FIELDS)) {
    if (shortcutsEnabled.checked) runShortcut(event);
  }
}

function runShortcut(event) {
  const key = event.key.toLowerCase();
  if (key === "j" || key === "k") return moveListFocus(key === "j" ? 1 : -1);
  // A held key must not approve one review after another.
  if (event.repeat) return;
  // While a rejection or a correction is being written, a stray key must not leave the page.
  const root = verdictForm && verdictForm.dataset.mode !== "choose" ? verdictForm : document;
  const target = findVisible(root, `[data-key="${CSS.escape(key)}"]`);
  if (!target) return;
  event.preventDefault();
  if (target.matches(TEXT_FIELDS)) target.focus();
  else target.click();
}

function preventDoubleSubmit(event) {
  if (event.target.method !== "post") return;
  if (document.body.ariaBusy) event.preventDefault();
  document.body.ariaBusy = "true";
  // The page stays if the user stops the navigation.
  setTimeout(() => (document.body.ariaBusy = null), 5000);
}

localizeTimes();
document.addEventListener("submit", preventDoubleSubmit);
window.addEventListener("pageshow", () => (document.body.ariaBusy = null));

if (shortcutsDialog) {
  document.addEventListener("keydown", handleKey);
  document.querySelector("#show-shortcuts").addEventListener("click", () => shortcutsDialog.showModal());
  shortcutsEnabled.checked = !localStorage.getItem(SHORTCUTS_OFF_KEY);
  shortcutsEnabled.addEventListener("change", () => {
    localStorage.setItem(SHORTCUTS_OFF_KEY, shortcutsEnabled.checked ? "" : "true");
  });
}

if (verdictForm) {
  for (const button of verdictForm.querySelectorAll("[data-open]")) {
    button.addEventListener("click", () => setMode(button.dataset.open));
  }
  for (const type of ["keydown", "pointerdown"]) {
    document.addEventListener(type, () => (lastInputTime = Date.now()));
  }
  renewClaim();
  setInterval(renewClaim, CLAIM_INTERVAL_MS);
}
