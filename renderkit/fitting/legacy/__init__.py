"""Resuming a fit that renderkit 0.1.0 began, which read some inputs otherwise.

A checkpoint's values are bound to where things stood: the objects' axes, the automatic camera, a capture's
coordinates and views. Its fingerprint is a checksum of that reading too, and nothing else can tell the same
files from others. So such a fit keeps that reading to its end (`Checkpoint.is_legacy`), from `scene` and
`capture`, and the scene that it saves states it in full. Its steps are those of any fit.

Its target is read rightly, with true colours and all masks, as fingerprints are of the values as stored.
Where that moves the target, the last, small learning rates could not follow, so `schedule` begins again.
"""
