// Image input by file picker, drop or paste, and file downloads.

import { createElement, getElement } from "./dom.js";

export function acceptImages(onImage) {
  const fileInput = getElement("file");
  const handleFiles = (event, [file]) => {
    if (!file) return;
    event.preventDefault();
    onImage(file);
  };
  getElement("choose").onclick = () => fileInput.click();
  fileInput.onchange = (event) => {
    handleFiles(event, fileInput.files);
    fileInput.value = "";
  };
  addEventListener("paste", (event) => handleFiles(event, event.clipboardData.files));
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.add("dropping");
  });
  addEventListener("dragleave", () => document.body.classList.remove("dropping"));
  addEventListener("drop", (event) => {
    document.body.classList.remove("dropping");
    handleFiles(event, event.dataTransfer.files);
  });
}

export function saveBlob(blob, name) {
  const link = createElement("a", { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
