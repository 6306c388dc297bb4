"""Planning a list of contractions and elementwise operations as a whole.

`grouping` decides which operations run together, piece by piece, so that what passes between them
stays in a core's cache. `cuts` chooses a CPU's pieces and `registers` a GPU's, and
`storage` gives every buffer its place.
"""
