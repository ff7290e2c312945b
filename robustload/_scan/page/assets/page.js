"use strict";
const STEP = 100;
const [data, large, table, filter, cause, shown, body, more] = [
  "data", "large", "findings", "filter", "cause", "shown", "rows", "more",
].map((id) => document.getElementById(id));

async function copy(button) {
  const text = JSON.parse(button.dataset.copy);
  let done = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A page in a frame, or one served over plain HTTP, has only the older way.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    done = document.execCommand("copy");
    document.removeEventListener("copy", fill);
  }
  button.dataset.state = done ? "copied" : "failed";
  setTimeout(() => delete button.dataset.state, 1500);
}

// A pair is enlarged whole. Of several readers' pictures, only the chosen one is.
function enlarge(button) {
  const figure = button.closest("figure");
  const copied = figure.cloneNode(true);
  const chosen = [...figure.querySelectorAll(".panel")].indexOf(button.closest(".panel"));
  copied.querySelectorAll(".panel").forEach((panel, number) => number === chosen || panel.remove());
  for (const zoom of copied.querySelectorAll(".zoom")) zoom.replaceWith(zoom.firstElementChild);
  large.querySelector("figure").replaceWith(copied);
  large.className = button.closest(".error") ? "error" : "warning";
  large.showModal();
}

document.addEventListener("click", ({ target }) => {
  if (target.closest(".copy")) copy(target.closest(".copy"));
  else if (target.closest(".zoom")) enlarge(target.closest(".zoom"));
  else if (large.open && !target.closest("figcaption, .file")) large.close();
});

// Equal for composed and decomposed letters, for both cases, and for wide and narrow spaces.
const fold = (text) => text.normalize("NFKC").toLowerCase();

function setUpTable() {
  const causes = [...cause.options].slice(1);
  const rows = JSON.parse(data.textContent).map(([number, files, label, message, split, row, twin]) => ({
    option: causes[number], files, label, message, twin,
    sample: [split, row === null ? "" : `row ${row}`].filter(Boolean).join(", "),
  }));
  let matches = rows;

  function searchText(row) {
    const { text, dataset } = row.option;
    const parts = [text, dataset.name, dataset.severity, ...row.files.flat(), row.label, row.message];
    return (row.searchText ??= fold([...parts, row.sample, row.twin].join("\n")));
  }

  function addFile(cell, [readable, quoted = readable]) {
    const [file, code, button] = ["span", "code", "button"].map((tag) => document.createElement(tag));
    file.className = "file";
    code.textContent = readable;
    Object.assign(button, { type: "button", className: "copy", title: "Copy the path, quoted if a shell needs that" });
    button.dataset.copy = JSON.stringify(quoted);
    file.append(code, button);
    cell.append(file);
  }

  function extend() {
    for (const row of matches.slice(body.rows.length, body.rows.length + STEP)) {
      const line = body.insertRow();
      line.className = row.option.dataset.severity;
      for (const text of [row.option.text, "", row.label, row.message, row.sample]) {
        line.insertCell().textContent = text;
      }
      for (const file of row.files) addFile(line.cells[1], file);
    }
    more.hidden = body.rows.length === matches.length;
    shown.textContent = `${matches.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
  }

  function select() {
    const words = fold(filter.value).split(/\s+/).filter(Boolean);
    matches = rows.filter((row) => (cause.value === "" || row.option.value === cause.value)
      && words.every((word) => searchText(row).includes(word)));
    body.replaceChildren();
    extend();
  }

  // Each history entry keeps its own filter, so that Back restores the controls and the table.
  function remember(how) {
    select();
    try {
      history[how]({ filter: filter.value, cause: cause.value }, "");
    } catch {
      // Safari limits how often the history may be written.
    }
  }

  function restore() {
    [filter.value, cause.value] = [history.state?.filter ?? "", history.state?.cause ?? ""];
    select();
  }

  filter.addEventListener("input", () => remember("replaceState"));
  cause.addEventListener("change", () => remember("replaceState"));
  more.addEventListener("click", extend);
  for (const link of document.querySelectorAll("a[data-cause]")) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      [cause.value, filter.value] = [link.dataset.cause, ""];
      remember("pushState");
      table.scrollIntoView();
    });
  }
  addEventListener("popstate", restore);
  addEventListener("pageshow", restore);
  restore();
}

if (table) setUpTable();
