"""The packages that training needs: their pins, and installing them."""
