format: 1
description: The model as it was trained; every step reads the whole cache.
mode: dense
