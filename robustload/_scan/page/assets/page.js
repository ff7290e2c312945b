"use strict";
const STEP = 100;
const [data, filter, cause, shown, body, more] = ["data", "filter", "cause", "shown", "rows", "more"]
  .map((id) => document.getElementById(id));
const causes = [...cause.options].slice(1);
const rows = JSON.parse(data.textContent);
let matches = rows;

function extend() {
  for (const [number, ...texts] of matches.slice(body.rows.length, body.rows.length + STEP)) {
    const row = body.insertRow();
    row.className = causes[number].dataset.severity;
    for (const text of [causes[number].text, ...texts]) row.insertCell().textContent = text;
  }
  more.hidden = body.rows.length === matches.length;
  shown.textContent = `${matches.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
}

function select() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  matches = rows.filter(([number, ...texts]) => {
    if (cause.value !== "" && number !== Number(cause.value)) return false;
    const text = texts.join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  body.replaceChildren();
  extend();
}

filter.addEventListener("input", select);
cause.addEventListener("change", select);
more.addEventListener("click", extend);
for (const link of document.querySelectorAll("a[data-cause]")) {
  link.addEventListener("click", () => {
    [cause.value, filter.value] = [link.dataset.cause, ""];
    select();
  });
}
extend();
