// All text reaches the page through here, as text. The page's policy forbids markup from strings.

const NEWS_MS = 6000;

/**
 * @template {HTMLElement} [Kind=HTMLElement]
 * @param {string} id
 * @param {new () => Kind} [_kind] only for the type checker
 */
export function byId(id, _kind) {
  return /** @type {Kind} */ (document.getElementById(id));
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {NoInfer<Partial<HTMLElementTagNameMap[Tag]>>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/**
 * Changes only what differs, so that a selection survives each refresh.
 * @param {Element} element
 * @param {string} text
 * @param {string} [className]
 */
export function show(element, text, className) {
  if (element.textContent !== text) element.textContent = text;
  if (className !== undefined && element.className !== className) element.className = className;
}

/**
 * Gives `parent` one child for each item, and keeps those that it has.
 * @template Item
 * @template {Element} Child
 * @param {Element} parent
 * @param {Item[]} items
 * @param {() => Child} create
 * @param {(child: Child, item: Item) => void} update
 */
export function showEach(parent, items, create, update) {
  while (parent.children.length > items.length) parent.lastElementChild?.remove();
  items.forEach((item, index) =>
    update(/** @type {Child} */ (parent.children[index]) ?? parent.appendChild(create()), item),
  );
}

let newsTimer = 0;

/** Says for a moment how an action went. @param {string} text @param {boolean} isGood */
export function announce(text, isGood) {
  // An open dialog covers the page.
  const places = [byId("news"), byId("letter-news")];
  places.forEach((place) => show(place, text, isGood ? "good" : "bad"));
  clearTimeout(newsTimer);
  newsTimer = setTimeout(() => places.forEach((place) => show(place, "")), NEWS_MS);
}
