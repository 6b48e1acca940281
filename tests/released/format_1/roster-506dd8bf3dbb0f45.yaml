# Public: every site needs the same names and keys.
format: secagg-roster
version: 1
sites:
  a: bd03382f33687a121fdf6b484b72e46a845abdc4953053649eafa9b7cad6764e
  b: c8a1e3d2dec9efb65edb954c2790c56eca90fb261db574c7a651ecb35aa26fb9
  c: 70e9c6b9d06189422e6717dd044638dbc6854e7d8f7439ca378e77ca64d72787
