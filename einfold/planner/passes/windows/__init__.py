"""The pass that turns steps with windows into plain problems, with a few copies at the edges."""
