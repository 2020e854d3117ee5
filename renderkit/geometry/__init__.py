"""Quaternions, Sim(3) transforms, SH rotation, camera maths and splines. Quaternions are w, x, y, z."""
