"""`--auto`: a cell that was written for one device, trained on all ranks.

Every rank runs the whole cell, from the same random state. A loader's batches are whole on every
rank until a backward pass shows that it trains. The next batch is a trial of whether its loss is
the mean of its parts, and later ones are split.
"""
