"""Passes, each of which takes plan records and returns plan records. None touches an array.

They apply in this order, and what is left is plain problems, which every backend can lower.

| Pass        | Takes                        | Returns                                          |
|-------------|------------------------------|--------------------------------------------------|
| `normalize` | A `Network`                  | A `Quotient` of networks that are not normalised |
| `slices`    | A `Problem` and its limits   | `Slices`: smaller problems, and loops over them  |
| `windows`   | A `Problem` that has windows | A `CommandList` of plain problems and copies     |
| `progress`  | `Slices` that have no loops  | The same, with commands that report progress     |
"""
