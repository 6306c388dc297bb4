"""PySCF reads this file as the suite imports it."""

# It never closes a calculation's checkpoint file, whose warning can fail a later, unrelated test.
scf_hf_SCF_mute_chkfile = True
