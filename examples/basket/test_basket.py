import unittest

from basket import total


class TotalTest(unittest.TestCase):
    def test_three_apples_and_a_melon(self):
        self.assertEqual(total([(5, 3), (4, 1)]), 19)

    def test_empty_basket(self):
        self.assertEqual(total([]), 0)
