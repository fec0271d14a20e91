"""The public ops: argument checks, the random draw and autograd, written once above the back ends."""
