// Joining two copies of a chat: a tab's and the stored one, or the stored one and an imported one.
// Each message is written by one run, so its copies differ only in how far they had got, and in their rating.

const wordsIn = ({ parts, results = [] }) => [...parts.map((part) => part.text ?? part.arguments ?? ""), ...results].join("");

/** All the words of a message, in a chat of any version. */
export const wordsOf = (node) => node.text ?? [...(node.rounds ?? []), node].map(wordsIn).join("");

const placeOf = ({ head, compared }) => JSON.stringify([head, compared]);
const ratingOf = (node) => JSON.stringify([node?.rating ?? null, node?.comment ?? ""]);

/** What a later merge needs to tell which side has changed what. */
export const baseOf = (chat) => ({
  place: placeOf(chat),
  settings: { ...chat.settings },
  ratings: new Map(chat.nodes.map((node) => [node.id, ratingOf(node)])),
});

/** A reply that was continued gives way to its continuation, unless something follows it. */
export function withoutReplaced(chat) {
  const parents = new Set(chat.nodes.map((node) => node.parent));
  const replaced = new Set(chat.nodes.flatMap((node) => node.replaces).filter((id) => !parents.has(id)));
  const nodes = chat.nodes.filter((node) => !replaced.has(node.id));
  const present = (id) => (replaced.has(id) ? nodes.findLast((node) => node.replaces.includes(id)).id : id);
  return { ...chat, nodes, head: present(chat.head), compared: chat.compared.map(present) };
}

function mergedNodes(ours, theirs, base) {
  const nodes = new Map(theirs.map((node) => [node.id, node]));
  for (const node of ours) {
    const other = nodes.get(node.id) ?? node;
    const [mine, its] = [wordsOf(node), wordsOf(other)];
    const ahead = Boolean(node.ended) === Boolean(other.ended) ? mine.length >= its.length : node.ended;
    const { rating, comment } = ratingOf(node) === (base?.ratings.get(node.id) ?? ratingOf()) ? other : node;
    nodes.set(node.id, { ...(ahead ? node : other), rating, comment });
    // Two exports of format 1 can hold one reply that was continued in two ways.
    if (!base && !mine.startsWith(its) && !its.startsWith(mine)) {
      const behind = ahead ? other : node;
      const id = `${node.id.slice(0, 50)}-${wordsOf(behind).length}`;
      nodes.set(id, { ...behind, id });
    }
  }
  return [...nodes.values()];
}

function mergedSettings(ours, theirs, base) {
  const names = Object.keys({ ...ours, ...theirs });
  const values = names.map((name) => [name, (JSON.stringify(ours[name]) === JSON.stringify(base[name]) ? theirs : ours)[name]]);
  return Object.fromEntries(values.filter(([, value]) => value !== undefined));
}

/** What we have changed since `base` is ours, and the rest theirs. With no `base`, the newer chat decides. */
export function merged(ours, theirs, base) {
  if (theirs.version < ours.version) return ours; // ours is theirs, converted
  const newer = theirs.updated > ours.updated ? theirs : ours;
  const { head, compared } = !base ? newer : placeOf(ours) === base.place ? theirs : ours;
  const { title, renamed } = theirs.renamed > ours.renamed || !ours.title ? theirs : ours;
  const settings = base ? mergedSettings(ours.settings, theirs.settings, base.settings) : newer.settings;
  const nodes = mergedNodes(ours.nodes, theirs.nodes, base);
  return withoutReplaced({ ...ours, title, renamed, updated: newer.updated, settings, head, compared, nodes });
}
