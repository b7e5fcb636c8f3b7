--- The report's style sheet. The runs' colours are Okabe and Ito's, which people who are colour-blind can tell apart.
return [[
:root { color-scheme: light dark; --line: #8884; --faint: #888; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1240px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; } h2 { font-size: 1.2em; margin-top: 2em; } h3 { font-size: 1em; }
table { border-collapse: collapse; display: block; overflow-x: auto; }
th, td { text-align: left; vertical-align: top; padding: .3em .9em .3em 0; border-bottom: 1px solid var(--line); }
.text { white-space: pre-wrap; overflow-wrap: anywhere; unicode-bidi: plaintext; font: 13px/1.4 monospace; }
.warning { border-left: 4px solid #d55e00; background: #d55e0018; padding: .5em .8em; }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 1em 1.5em; }
figure { margin: 0; } figcaption { font-weight: 600; overflow-wrap: anywhere; }
.note { margin: 0; font-size: 13px; color: var(--faint); } .note span { margin-right: .8em; }
img { width: 100%; image-rendering: pixelated; }
summary { cursor: pointer; margin: 1em 0; }
svg line { stroke: var(--line); } svg text { fill: var(--faint); font-size: 11px; }
svg polyline { fill: none; stroke: currentColor; stroke-width: 1.6; } svg circle { fill: currentColor; }
svg .best { fill: none; stroke: currentColor; stroke-width: 1.6; }
.pairs table { display: table; table-layout: fixed; width: 100%; }
.run0 { color: #0072b2; } .run1 { color: #e69f00; } .run2 { color: #009e73; } .run3 { color: #cc79a7; }
.run4 { color: #56b4e9; } .run5 { color: #d55e00; } .run6 { color: #888; }
.dashed polyline { stroke-dasharray: 5 3; }
]]
