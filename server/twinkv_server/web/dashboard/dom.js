// Makes elements, and updates the page in place so that selected text stays selected.
"use strict";

function byId(id) {
  return document.getElementById(id);
}

// Strings become text nodes, so nothing that a client sent is ever read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// An element with a key is known again in the next update, wherever it then stands.
function keyed(key, made) {
  made.dataset.key = key;
  return made;
}

// Makes the children of `parent` equal to `wanted`, and keeps every node that it can.
function updateChildren(parent, wanted) {
  const shown = new Map([...parent.childNodes].map((node, index) => [identity(node, index), node]));
  const children = wanted.map((node, index) => {
    const key = identity(node, index);
    const existing = shown.get(key);
    shown.delete(key);
    return existing ? updateNode(existing, node) : node;
  });
  const kept = new Set(children);
  for (const node of [...parent.childNodes]) {
    if (!kept.has(node)) {
      node.remove();
    }
  }
  putInOrder(parent, children);
}

function identity(node, index) {
  return node.dataset?.key ?? `${node.nodeName} ${index}`;
}

function updateNode(node, wanted) {
  if (node === wanted || node.isEqualNode(wanted)) {
    return node;
  }
  if (node.nodeType === Node.TEXT_NODE) {
    updateText(node, wanted.data);
    return node;
  }
  node.className = wanted.className;
  if (node.title !== wanted.title) {
    node.title = wanted.title; // only then, since an empty title hides the parent's tooltip
  }
  node.style.width = wanted.style.width;
  updateChildren(node, [...wanted.childNodes]);
  return node;
}

// Replaces only the part that differs, so that a selection before or after it lasts.
function updateText(node, text) {
  const old = node.data;
  const shorter = Math.min(old.length, text.length);
  let head = 0;
  while (head < shorter && old[head] === text[head]) {
    head += 1;
  }
  let tail = 0;
  while (head + tail < shorter && old.at(-1 - tail) === text.at(-1 - tail)) {
    tail += 1;
  }
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}

// A node that is moved loses its selection, so the others are moved around the selected one.
function putInOrder(parent, children) {
  const anchor = getSelection().anchorNode;
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next || child.contains(anchor)) {
      next = child.nextSibling;
    } else {
      parent.insertBefore(child, next);
    }
  }
}
