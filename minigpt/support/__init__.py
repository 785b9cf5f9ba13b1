"""What every part needs: errors, atomic files, devices, tables and the look of plots."""
