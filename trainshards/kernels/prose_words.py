"""The words that the quality rules look for, and those by which English is recognized."""

STOP_WORDS = "the be to of and that have with"

# How words are cut.
ABBREVIATIONS = """
a b c d e f g h i j k l m n o p q r s t u v w x y z a.m p.m e.g E.g i.e I.e vs
Mr Mrs Ms Dr Prof Jr St Mt Gen Gov Sen Rep Rev Adm Messrs Bros co Co Corp Inc Ltd
Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec
Ala Ariz Ark Calif Colo Conn Del Fla Ga Ill Ind Kan Ky La Mass Md Mich Minn Miss Mo Mont Neb Nev
Okla Ore Pa Tenn Va Wash Wis
"""
CONTRACTING = """
i you he she it we they who what when where why how there that this these those
ca could do does did had may might must need ought sha should wo would ai are is was were have has
"""
WHOLE = ":) :-) ;) ;-) :( :-( :D :-D :P :-P :p :/ =) (: <3 's ’s 'em ’em 'cause and/or w/o Ph.D."
UNITS = "km m dm cm mm nm ha yd in ft kg g mg t lb oz mph kb mb gb tb KB MB GB TB K M G T am pm"

# Lines of code start with these.
KEYWORDS = """
def elif from import return class struct typedef namespace using const var void int assert function
"""

# The commonest words, and those of menus, shops and forms, which have few of the former.
ENGLISH = """
the of and that have with this it you your are not from they their them his she which what who
when where why how whose whom would could should can cannot been were has had does did doing there
these those than then about into our out up if or but any some such only other more most many much
very just because before after between through during without within over one two three first new
its it him my thou thee thy shall must may being each both get make like know see now here well
good great best free use used using way time people year years day days work world life right down
off back never always said say says please thank thanks yes n't n’t 's ’s 'll ’ll 're ’re 've ’ve
contact search privacy policy terms sign log read share view next previous click buy cheap price
sale add subscribe follow rights reserved account help health business sports events us
"""

# These say nothing about the language, however they end.
SHARED = """
to be in is on at as an by for was we he me do go so no all also will am via per etc de la
"""

# The commonest words of other languages that are written in Latin letters. A word with a letter
# beyond ASCII need not be listed.
FOREIGN = """
der die das und ist nicht ein eine einen einem einer den dem des von mit auf sich auch werden wird
wurde wurden sind oder aus bei nach wie ich sie wir zum zur im zu es kann kein keine wenn aber als
noch nur vom wer welche welcher welches welchen wann haben hatte sein mehr alle diese dieser
het een van en dat op te zijn voor niet aan ook er maar om naar deze wordt worden geen bij uit
och att det som av inte har ett till og ikke af til ved kan skal eller fra ska jeg
le les du et est une dans pour que qui pas sur au aux avec sont par ce cette vous nous il ne se ou
el los las del una con por para al su sus como pero fue lo este esta y un
di che non della delle dei gli nel sono da dos em uma um os ao na mais ser com
els amb din cu pe nu sau este pentru
nie jest ze od po za je jak lub dla pro nebo ali ili sa
ja ei ole oli tai kui az egy nem meg vagy
bir ve bu ile olarak yang dan dengan untuk tidak ini itu dari dalam akan pada atau
ang ng mga ya wa kwa eta ez
"""

# The last two letters of nearly all English words.
ENDINGS = """
ad al am an ap ar as at aw ax ay be bs by ce ch ck cs ct cy de ds dy ed ee ek el em en ep er es et
ew ex ey fe ff fs ft fy ge gh gn gs gy he hs ht hy ic id il im in ip ir is it ix ke ks ky ld le lf
lk ll lm lp ls lt ly mb me mp ms my nd ne ng nk ns nt ny ob od og ok ol om on oo op or os ot ow ox
oy pe ph ps pt py rd re rk rl rm rn rs rt ry se sh sk sm ss st sy te th ts ty ub ue ug ul um un up
ur us ut ve vy we wn ws xt ys ze zy
"""
