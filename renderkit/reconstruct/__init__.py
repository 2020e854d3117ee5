"""From raw footage to a clean splat: camera poses by structure from motion, and cleaning and converting."""
