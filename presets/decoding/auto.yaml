format: 1
description: The default. Each row is read exactly, or as by sparse where that is faster.
mode: auto
