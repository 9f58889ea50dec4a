from support.tutorial import check_tutorial


def test_the_tutorial_prints_what_its_page_shows(directory):
    check_tutorial(directory)
