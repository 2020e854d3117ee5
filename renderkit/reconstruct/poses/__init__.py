"""Camera poses for a video or a folder of photos, by structure from motion with pycolmap.

`api` checks the input and starts `worker`, a process that runs `pipeline`. It alone imports pycolmap.
"""
