// Reads {name: document} from standard input and writes {name: [error, ...]}.
const { readFileSync } = require("node:fs");
const { Parser } = require("@asyncapi/parser");

const ERROR = 0;

async function errorsOf(source) {
  const { document, diagnostics } = await new Parser().parse(JSON.stringify(source));
  const errors = diagnostics
    .filter(({ severity }) => severity === ERROR)
    .map(({ code, path, message }) => `${code} at ${path.join(".")}: ${message}`);
  return document || errors.length ? errors : ["the parser gave no document"];
}

async function main() {
  const report = {};
  for (const [name, source] of Object.entries(JSON.parse(readFileSync(0, "utf8")))) {
    report[name] = await errorsOf(source);
  }
  console.log(JSON.stringify(report));
}

main();
