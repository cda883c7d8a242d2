"""A notebook as a script for plain torchrun.

    notebook.Entry -> reading.Cell -> selection, reruns -> adapting -> script and launch -> command

`reading` turns IPython's syntax into Python, `selection` chooses the cells, and `adapting` changes
what only works in a kernel. Each edits the user's own text, and leaves a note where it cannot.
"""
