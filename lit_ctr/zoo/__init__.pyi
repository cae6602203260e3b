from .entries import listing as listing
from .entries import publish as publish
from .training import train as train
from .training import verify as verify
