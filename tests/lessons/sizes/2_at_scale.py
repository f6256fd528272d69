WORKS = [
    {
        "LAYERS": 14,
        "WIDTH": 9216,
        "TOKENS": 20000,
        "RANKS": 12,
        "MLP_WIDTH": 30000,
        "STAGE_LAYERS": 3,
        "MICROBATCHES": 15,
    }
]
REFUSED = [
    ({"WIDTH": 1000}, "WIDTH must be a multiple"),
    ({"RANKS": 2}, "RANKS must be at least 8"),
    ({"LAYERS": 2}, "too little work"),
]
