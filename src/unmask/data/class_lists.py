"""Lists of classes that `keep` and `drop` may name.

The lists for Tiny ImageNet are ours, drawn up from the class names alone, since Abbasi et al. do
not give theirs. They hold the WordNet ids of classes that are, or look much like, one of CIFAR's.
"""

# CIFAR-100's own grouping (Krizhevsky 2009), which folders and torchvision's copy do not carry.
_SUPERCLASSES = {
    "aquatic_mammals": "beaver dolphin otter seal whale",
    "fish": "aquarium_fish flatfish ray shark trout",
    "flowers": "orchid poppy rose sunflower tulip",
    "food_containers": "bottle bowl can cup plate",
    "fruit_and_vegetables": "apple mushroom orange pear sweet_pepper",
    "household_electrical_devices": "clock keyboard lamp telephone television",
    "household_furniture": "bed chair couch table wardrobe",
    "insects": "bee beetle butterfly caterpillar cockroach",
    "large_carnivores": "bear leopard lion tiger wolf",
    "large_man-made_outdoor_things": "bridge castle house road skyscraper",
    "large_natural_outdoor_scenes": "cloud forest mountain plain sea",
    "large_omnivores_and_herbivores": "camel cattle chimpanzee elephant kangaroo",
    "medium_mammals": "fox porcupine possum raccoon skunk",
    "non-insect_invertebrates": "crab lobster snail spider worm",
    "people": "baby boy girl man woman",
    "reptiles": "crocodile dinosaur lizard snake turtle",
    "small_mammals": "hamster mouse rabbit shrew squirrel",
    "trees": "maple_tree oak_tree palm_tree pine_tree willow_tree",
    "vehicles_1": "bicycle bus motorcycle pickup_truck train",
    "vehicles_2": "lawn_mower rocket streetcar tank tractor",
}

_LIKE_CIFAR10 = {
    "automobile": "n02814533 n03100240 n03670208 n04285008 n03444034",
    "bird": "n01855672 n02002724 n02056570 n02058221",
    "cat": "n02123045 n02123394 n02124075 n02125311 n02129165",
    "deer": "n02415577 n02423022",
    "dog": "n02085620 n02094433 n02099601 n02099712 n02106662 n02113799",
    "frog": "n01641577 n01644900",
    "ship": "n03662601 n03447447",
    "truck": "n03796401 n03977966 n04146614 n04487081 n04465501",
}

_LIKE_CIFAR100 = {
    "aquarium_fish": "n01443537",
    "bear": "n02132136",
    "bee": "n02206856 n02190166",
    "beetle": "n02165456",
    "bottle": "n02823428 n03937543 n03983396 n04560804",
    "bridge": "n04311004 n04366367 n04532670",
    "bus": "n04146614",
    "butterfly": "n02279972 n02281406",
    "camel": "n02437312",
    "caterpillar": "n01784675",
    "cattle": "n02403003 n02410509",
    "chair": "n04099969",
    "chimpanzee": "n02481823 n02480495 n02486410",
    "clock": "n04328186",
    "cockroach": "n02233338",
    "crocodile": "n01698640",
    "cup": "n07920052 n02815834",
    "elephant": "n02504458",
    "hamster": "n02364673",
    "house": "n02793495 n04417672",
    "keyboard": "n03085013",
    "lamp": "n03637318",
    "lawn_mower": "n03649909",
    "lion": "n02129165 n02125311",
    "lizard": "n01629819",
    "lobster": "n01983481 n01984695",
    "man": "n02669723 n03763968",
    "mountain": "n09193705 n09246464",
    "mushroom": "n07734744",
    "orange": "n07747607 n07749582",
    "plate": "n07579787",
    "raccoon": "n02509815",
    "rocket": "n04008634",
    "sea": "n09428293 n09332890",
    "seal": "n02074367",
    "snail": "n01944390 n01945685",
    "snake": "n01742172",
    "spider": "n01774384 n01774750 n04275548",
    "streetcar": "n04487081",
    "sweet_pepper": "n07720875",
    "table": "n03179701 n03201208",
    "telephone": "n03902125",
    "tractor": "n04465501",
    "train": "n02917067 n03393912",
    "woman": "n02837789 n03770439 n03617480",
}

CLASS_LISTS = {name: members.split() for name, members in _SUPERCLASSES.items()} | {
    # The paper's.
    "cifar100-like-cifar10": [
        "large_carnivores",
        "medium_mammals",
        "small_mammals",
        "vehicles_1",
        "vehicles_2",
    ],
    "tiny-imagenet-like-cifar10": " ".join(_LIKE_CIFAR10.values()).split(),
    "tiny-imagenet-like-cifar100": " ".join(_LIKE_CIFAR100.values()).split(),
}
