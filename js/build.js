// Usage: node build.js [OUTDIR]
import { mkdir, readFile, rename, writeFile } from "node:fs/promises";
import { dirname, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

const here = dirname(fileURLToPath(import.meta.url));
const outdir = process.argv[2] ? resolve(process.argv[2]) : resolve(here, "../ggnb/_static");
const { outputFiles, metafile } = await build({
  absWorkingDir: here,
  entryPoints: { widget: "src/widget.ts", page: "src/page.ts", style: "src/style/index.css" },
  bundle: true,
  minify: true,
  format: "esm",
  target: ["es2022", "chrome111", "firefox113", "safari16.4"],
  outdir,
  write: false,
  metafile: true,
});
await mkdir(outdir, { recursive: true });
for (const { path, contents } of outputFiles) {
  await writeFile(`${path}.new`, contents);
  await rename(`${path}.new`, path);
}

// The bundled libraries' licences ask that their notices go with them.
const inputs = Object.keys(metafile.inputs);
const libraries = inputs.flatMap(
  (path) => path.match(/^node_modules\/(@[^/]+\/)?[^/]+/)?.[0] ?? [],
);
const notices = [...new Set(libraries)].sort().map(async (folder) => {
  const licence = await readFile(resolve(here, folder, "LICENSE"), "utf8");
  return `${folder.replace("node_modules/", "")}\n\n${licence}`;
});
await writeFile(resolve(outdir, "LICENSES.txt"), (await Promise.all(notices)).join("\n\n"));
