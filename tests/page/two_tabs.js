// Two tabs act on one chat at random, and save at random times. Returns the first thing that goes wrong.
async (url) => {
  const { baseOf, merged, withoutReplaced, wordsOf } = await import(url);
  for (let seed = 1; seed <= 1000; seed++) {
    let state = seed * 7919;
    const below = (count) => (state = (state * 48271) % 2147483647) % count;
    let made = 0;
    const node = (parent, text, replaces = []) =>
      ({ id: `n${made++}`, parent, parts: [{ text }], ended: "stop", replaces, rating: null, comment: "" });
    const first = node(null, "first");
    let stored = { version: 2, title: "t", renamed: 0, updated: 0, settings: {}, head: first.id, compared: [], nodes: [first] };
    const tabs = [0, 1].map(() => ({ chat: structuredClone(stored), base: baseOf(stored) }));
    const save = (tab) => {
      tab.chat = merged(tab.chat, structuredClone(stored), tab.base);
      [stored, tab.base] = [structuredClone(tab.chat), baseOf(tab.chat)];
    };
    const [written, follows, settings, backups] = [["first"], new Map(), {}, []];
    for (let step = 1; step <= 25; step++) {
      const who = below(2);
      const { chat } = tabs[who];
      const picked = chat.nodes[below(chat.nodes.length)];
      const add = (added) => {
        chat.nodes.push(added);
        written.push(wordsOf(added));
        Object.assign(chat, withoutReplaced({ ...chat, head: added.id, updated: step }));
      };
      [
        () => (follows.set(`m${step}.`, wordsOf(picked)), add(node(picked.id, `m${step}.`))),
        () => add(node(picked.parent, `${wordsOf(picked)}+${step}.`, [...picked.replaces, picked.id])),
        () => (chat.head = picked.id),
        () => (settings[`of${who}`] = chat.settings[`of${who}`] = step),
        () => (delete settings[`of${who}`], delete chat.settings[`of${who}`]),
        () => save(tabs[who]),
        () => backups.push(structuredClone(stored)),
      ][below(7)]();
    }
    [0, 1, 0].forEach((who) => save(tabs[who]));
    const outline = ({ nodes }) => nodes.map(({ id }) => id).sort().join();
    const byId = new Map(stored.nodes.map((one) => [one.id, one]));
    const texts = stored.nodes.map(wordsOf);
    const checks = {
      "a message is lost": written.every((text) => texts.some((kept) => kept.startsWith(text))),
      "a message is doubled": new Set(texts).size === texts.length,
      "a message has no way to it": stored.nodes.every((one, at) => !one.parent || stored.nodes.slice(0, at).includes(byId.get(one.parent))),
      "a message follows another reply": stored.nodes.every((one) => !follows.has(wordsOf(one)) || wordsOf(byId.get(one.parent) ?? first) === follows.get(wordsOf(one))),
      "the head is gone": byId.has(stored.head),
      "a setting is lost": ["of0", "of1"].every((name) => stored.settings[name] === settings[name]),
      "the tabs differ": outline(tabs[0].chat) === outline(tabs[1].chat) && tabs[0].chat.head === tabs[1].chat.head,
      "an old backup changes it": backups.every((backup) => outline(merged(stored, backup)) === outline(stored)),
    };
    for (const [problem, holds] of Object.entries(checks)) if (!holds) return `${problem}, with seed ${seed}`;
  }
  return null;
}
