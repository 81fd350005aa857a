"""The few words whose part in a sentence minimal edits must know, in lower case.

English comes first in each list. The rest is German, French, Spanish, Italian, Portuguese, Dutch, Russian and Chinese.
"""

# ruff: noqa: RUF001


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _groups(text: str) -> list[frozenset[str]]:
    return [_words(group) for group in text.split("|")]


NEGATIONS = _words("""
    no not never none nothing nobody nowhere neither nor cannot without unless except hardly scarcely barely
    nicht nichts nie niemals niemand kein keine keinen keinem keiner keines ohne weder nein
    ne pas non jamais rien aucun aucune sans ni nunca nada nadie ningún ninguno ninguna sin
    mai niente nulla nessuno nessuna senza né não nem sem nenhum nenhuma ninguém niet geen nooit niets zonder
    не нет ни без никогда ничего нельзя nie nej inte ikke ej ei değil لا لم لن ليس לא אין नहीं न मत 안 못
    不 没 沒 无 無 非 未 别 別 勿 否 莫 ず ぬ
""")

NUMBERS = _words("""
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion trillion
    first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth once twice half dozen lakh crore
    eins zwei drei vier fünf sechs sieben acht neun zehn elf zwölf zwanzig dreißig hundert tausend milliarde
    deux trois quatre cinq sept huit neuf dix onze douze treize quinze seize vingt trente cent mille milliard
    uno dos tres cuatro cinco seis siete ocho nueve diez doce trece veinte treinta sesenta setenta cien mil millón
    due tre quattro cinque sei sette otto nove dieci venti trenta sessanta settanta cento milione miliardo
    dois duas três quatro sete oito dez doze treze vinte cem milhão bilhão
    twee drie vijf zes zeven negen tien twaalf twintig honderd duizend miljoen miljard
    один два две три четыре пять шесть семь восемь девять десять двенадцать двадцать сто тысяча миллион миллиард
    零 〇 一 二 两 兩 三 四 五 六 七 八 九 十 百 千 万 萬 亿 億 半
""")

# The forms of one word, where spelling alone doesn't show it, and pairs that grammar chooses between.
FORMS = _groups("""
    a an | this these | that those | who whom | whose who's | less fewer | much many | i me | of have
    | am is are be | was were | be been being | has have had having | do does did done | doesn't don't | isn't aren't
    | wasn't weren't | hasn't haven't | there their they're | to too | your you're | child children childs
    | person people | man men | woman women | foot feet | tooth teeth | mouse mice | good well
    | go goes went gone goed | see saw seen | take took taken | give gave given | write wrote written
    | make made | buy bought buyed | bring brought | think thought | teach taught teached | catch caught catched
    | find found | keep kept | leave left | say said | pay paid | tell told | eat ate eaten | speak spoke spoken
    | break broke broken | choose chose chosen | know knew known | run ran | get got gotten
    | der die das den dem des | ein eine einen einem einer eines | bin bist ist sind seid | hat habe haben hast
    | le la les | un une | suis es est sommes êtes sont | ai as a avons avez ont | el la los las | un una uno | es son
    | il lo la i gli le | è sono | o a os as | um uma | é são | de het | is zijn
""")

# Swapping two words of a group changes who, whether or when, however alike they look.
CONTRASTS = _groups("""
    can could may might must shall should will would
    | i we you he she it they | me us you him her it them | my our your his her its their
    | all any many some each every few | and or but | now new | in on | if of | for from | most least | last least
    | kann muss soll darf will | mein dein sein | ich dich mich sich | mon ton son | ma ta sa | mes tes ses
    | nous vous | notre votre | mi tu su | nuestro vuestro | мы вы | наш ваш | он она | 我 你 他 她 | 买 卖 | 買 売
""")

# What a writer leaves out or leaves over by mistake, and a reader supplies or skips without a doubt.
SMALL_WORDS = _words("""
    a an the to of in on at is are be been has have it we you
    der die das den dem des ein eine einen einem einer zu ist le la les un une de à est el los las una es
    il lo gli di è o os um uma é het een te
""")

# A capital after one of these marks a noun, and not a name.
GERMAN_DETERMINERS = _words("""
    der die das den dem des ein eine einen einem einer eines im am zum zur vom beim diese dieser dieses diesem diesen
""")

# Other words that often start a sentence, where a capital could also mean a name.
COMMON = SMALL_WORDS.union(*FORMS, *CONTRASTS) | _words("""
    with when what which where while why how then than here also after before because about only other such use
""")

NEGATING_PREFIXES = _words("un in im il ir non dis de des mis anti ab a ne nie on не без бес")
OPPOSED_STARTS = [
    *(("in", "ex"), ("im", "ex"), ("im", "em"), ("in", "de"), ("en", "de"), ("a", "de"), ("up", "un"), ("en", "dis")),
    *(("min", "max"), ("micro", "macro"), ("inter", "intra"), ("hyper", "hypo"), ("sub", "super"), ("pre", "post")),
]
OPPOSED_ENDS = [("er", "ee"), ("or", "ee"), ("ers", "ees"), ("ors", "ees"), ("er's", "ee's"), ("or's", "ee's")]

# Patterns, each with what an American writes there.
BRITISH_SPELLINGS = {
    r"(?<=\w{3})our(?=(?:s|ed|ing|able|al|ite|ful)?$)": "or",
    r"(?<=\w{3}[iy])s(?=(?:e[sdr]?|ers|ing|ations?|able)$)": "z",
    r"(?<=(?:cen|me|li|thea)t)re(?=s?$)": "er",
    r"(?<=(?:trave|labe|mode|cance|tunne|signa|channe)l)l(?=ed|ing|er)": "",
    r"(?<=(?:lic|def|off)en)c(?=es?$)": "s",
}
