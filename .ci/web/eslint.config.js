import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["broker/dashboard/uplot/"] },
  js.configs.recommended,
  { files: ["tests/web/*.mjs"], languageOptions: { globals: globals.node } },
  {
    languageOptions: { globals: { ...globals.browser, uPlot: "readonly" } },
    rules: { "no-unused-vars": ["error", { argsIgnorePattern: "^_" }] },
  },
];
