"""Everything that touches the IPython shell: magics, completion and hooks on cells."""
