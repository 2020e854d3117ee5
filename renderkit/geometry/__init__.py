"""Quaternions, Sim(3) transforms, SH rotation and camera maths. Quaternions are w, x, y, z throughout."""
