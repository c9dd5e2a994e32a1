// Serves a decision provider: {id, request} lines come in, and {id, reply} or {id, error} lines go out.
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

// What the provider prints must not be taken for a reply.
const send = process.stdout.write.bind(process.stdout);
process.stdout.write = process.stderr.write.bind(process.stderr);

const file = process.argv[2];
const loading = import(pathToFileURL(file));
loading.catch(() => {}); // Each request reports it.

async function answer({ id, request }) {
  try {
    const provider = await loading;
    const decide = provider.decideAgentCapability ?? provider.decide;
    if (typeof decide !== "function") throw new Error(`${file} must export decideAgentCapability or decide`);
    return JSON.stringify({ id, reply: (await decide(request)) ?? null });
  } catch (error) {
    return JSON.stringify({ id, error: String(error) });
  }
}

createInterface({ input: process.stdin, crlfDelay: Infinity })
  .on("line", async (line) => send(`${await answer(JSON.parse(line))}\n`))
  .on("close", () => process.exit(0));
