"""The compiled arithmetic: tiles and packs, for each dtype and semiring."""
