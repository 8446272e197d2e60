"""A GPU that is not there. `device.FakeDevice` is the way in, and `placement` tells how it is done."""
