#include "quants/grids.h"

#include <cstddef>

namespace ggnb {
namespace {

// Read as a number in base `base`, with a digit for each coordinate's level, every grid is in
// ascending order. So a grid is stored as the gap before each point: a to z and 0 to 5 stand
// for 0 to 31, and each '+' before one adds 32.
template <int points, size_t base>
constexpr Grid<points> grid(int axes, const uint8_t (&levels)[base], const char* gaps) {
  Grid<points> result{};
  uint32_t number = 0;
  for (uint64_t& point : result.points) {
    for (; *gaps == '+'; ++gaps) number += 32;
    number += *gaps >= 'a' ? *gaps - 'a' : *gaps - '0' + 26;
    ++gaps;
    uint32_t digits = number;
    for (int axis = 0; axis < axes; ++axis, digits /= base) {
      point |= uint64_t{levels[digits % base]} << 8 * axis;
    }
  }
  return result;
}

}  // namespace

constexpr Grid<2048> kGridIq1 = grid<2048>(
    8, {0, 8, 16},
    "acccccdfcecfgccifcecffcecebgcccbfgecececccbhgccifcecffcecfggfecceccddcceclccigggeebpgggcbbic"
    "ciceebbcbbcccccccjdccccbbcoemcgcccdbecggcelcecffcecfgeifcecffcecfgcefbgibdgcemcccgfcecffcecf"
    "ggddfccccffceckbcefbgcgececbdmccfdgcccccccecegebbbbbbcceiicgcqcciffcecccecigccigecfbcbdefdbb"
    "cccbbceccgecdbcbbccbdececcbbccccccccbbfbbbbcbccbbcccbbccbbcbbcbbccgcbbibbcceecbbcccdbbbdcbcb"
    "bgddciemeigcccceccbbcccggckoccecdhbbcecbbcbbeeidbcceecjhhchcccccceecggedkcecffccccfggddfcecf"
    "fccccfgceghbegccccbbiffcggfccdfcecfgecggfccdfcecficcgibbcecccgigceddmgggcececbdecckcdbcccccc"
    "gfcfggggfbgfceikcecffcecfgckfceckcecidcegkcecgcccgffcfbfceckcecfgecgfcecffcecfgeimeccccccqed"
    "eebcccecbbccecgccccbbcbfccccceccfbblgccigkceeejfkgmdjgccccbbfbcccceccccfbgdbceccbbcceeccbbcc"
    "bcbbbbdcbbcebbcecbbcbfcccddfbcccceccccdbbcbceccedeebgccigdefhfcececccggcccggdbdbdbcecceeecbb"
    "bbccccbdgcecbbecccqqccgcceeokgcbbcececcecececbbcgcicgcdbecgcbbccbbbbcebbcccbbccbbbbbbbbccbbc"
    "ecgcbbcceecegcecciceccbbcecjfccdbejbgcbbbbddccccbbcbbbcbbbbbcbbbbccgcccbbcdcbecbbbbccbbbbbcb"
    "ccbbccbbbbbbbcbbbbbbbbbbcbbbbbccbdbbbcbbbbdcbbccbbbcbbdcbcbcbbbbbbbddbbbbbbbbbbbbbccbdecbbbb"
    "cdedcbbbfbbccecehfccccbbbbccbbhfccccegdbceccbbcggcbbccbbbbbbbbccbbcddddcbbbbgidhebebcgcbddbb"
    "becccchdcbbccmiccgigebbcccccdnigcccecgbdcgdddbcgbdefdcgecmeclbeibbdngeipbcbdceccccccccbbcbbc"
    "cibdccbbbbcccegcccdbcobbccbcbbcdcbbchcbcdbcbdcbbffgffbbceccccbbbcbecdcceecbbcdcdpcggkcecgggf"
    "ifcgegccccbdbbecbbcceedbffgcbdmebncececcebdhhdcgececkcecffbcccgfcecffcecfgcccggcecccbbbfccgd"
    "fccgfcecffceclcegfcecffcecnemchdecceoemgecegccbdcecbbcbfbbcccccccccioecggcebbedbcedfghegcecf"
    "fceccdgcegdccecffcecfbfccigccccccecckkcgfcecffcecfgccncecffcecfgebbggecgccibfgcccggccccecccc"
    "cccefbcbbcecicgccecccggcegiccccccicgicldcceecieiccbbbbcbbcicgbbcegceccbbcbbcdddbccbbccbbbbbb"
    "bbccbbcddcebbbbcbbccccccgedcfcgcbdbcbcgcfbebdbbiccgkcggeeccbdebjgecgicccccccbbcceccccccbbcec"
    "bdccgcceceijjicccecemgcbbncecffcecfgccclcecffcecfddcccbpcddcccckfcdcnecbheecfgecgfcecffcecrg"
    "gcgdbcccdbbbg2cccccicecgcbbcgeccbbceccqgedcdicddcbbdcmeebcdccececkceclccclcecffcecfieddgieec"
    "eclfnceckceclccncecffcec");

constexpr Grid<256> kGridIq2Xxs = grid<256>(
    8, {8, 25, 43},
    "accccccgcecccggecgcgmicgeo4mmcs+e0cgkcgcemkcgmgcemouckycs4sgecgmecgcwyy+yk++gcgkismgeogmsik+"
    "qk+sgmemu+k+a+co++ecgs20e++e+o+mcgwqic+si+qc++qcgso+i2u+++aym+q+++4+ucggecggiekcgss2ieyiyik4"
    "gm+eqwk+2++scgse+s+kek+y+asgegc+egy0+o++g++qcy++k+g+kkg+a+2+2++ogsy4+i+y4+ee++wc+o++++g+++++"
    "+wcgu22mm++a++icgeos+e+a+cwus+g++s++y++kgmg+ow+i+0+suk++y+++++u+m++++s+cw4++k+++a++++++++i+q");

constexpr Grid<512> kGridIq2Xs = grid<512>(
    8, {8, 25, 43},
    "accccccccccccecccccccecgcccececkccccccccccgcccecggecgscccecgkcgeoiucccccccecgccceccekcgsccce"
    "cgkcgki2cgoec2yccccccgegcggmsiccgs2gusg+mekcccccccecgcccecgiccgscccecgkcgsmcoccess+ecccecgkc"
    "ecmg2cgs+wmw+qcgcqmuwe+o++e+kcccccccgkcgsskcgsgq+au+cyecgqc+w2k+amq+2egckwuo+0mym+gecucccccc"
    "cecgccccccgegcgscccecgkcgseqicgcoc+wcccececkcgsmqcgmg+mkiwg+ocgseii+ckugq+a++occcecggecgs2cg"
    "eoc+u4+sccgkisksig+qg+i+awimqi+c2kc+++oycgsmimuc+++go4qo++mse+m++y+u+s++a+ci+ccccecgiccgscwc"
    "ccceskg+gs+ecqgecgccosqu4+ou+g2gqwkcwi+++a+cgikecgsoqyu2++kuue0gg++a+gc+m++0+i+g+2+a+ececki+"
    "o+og+ceceu2s+e+i++++quukce+qgg+wc+oc+gq");

constexpr Grid<1024> kGridIq2S = grid<1024>(
    8, {8, 25, 43},
    "accccccccccccecccccccecccccccecgeeccccccccecgccceccccececgccgcgcccecgiccccceoeeeiicccccccecc"
    "cccccccccccccgccccececgcccccccccececccccccecgcccecgkcccceoececgkcgscccecccceeccccccccecgeioc"
    "cgccceiececgkiskcieck+cmccccccceccecccecccccccecceececgccccccccccccecccccccecgcccecqcecegcge"
    "gcqcgsccceccccececccccccecgcccecgkcccccccecgcccecgkcgsececgkcgs0ccccceceicccecgkcycccecgkcgq"
    "wkgso+icccecccceeccgccigieoccgccgiccgcgkcgsimecegycqeccccececgcccecgkcgsececgkcgoe2cgsq+gegc"
    "qcg0sccg+0wm2mcucccccccccccecccccccccccgcgececgccceccccccgcccccccecgcccecgkcgcccggececgkcycc"
    "ccccccccccecccccccecgcccecgkcccccccecgcccecgiccgscccecgkcgswgceccccecgcccecgmgscccecgkcgsooc"
    "gs+wcccecccccccecccccccecgcccecqcccccccecgcccecgkcgsececgkcgqc2cccccccecgcccecgkcgscccecgkcg"
    "s2cgoe+wcccecgkcgik2cgs+wq+kueccecccecgececgmgscccecgkcgsqogso+aiececgkcgs2cgsiqoq++cqcg+ium"
    "0++u+micccececegcgccceiegcqceccccecgcccecqcgqceeccqcg+occccccceicccecgkcgscccecgkcgsiucgqc+w"
    "egcqcg+gicyw+uwcmsiceccccggcccecgkcgsegcqcgi+gcgs+secccecgkcgsoocgs+kei+aq+ccgoe+uc+ce+++kse"
    "eeigccg+gg2w+cgmec4ecqecgs+cogq+++g+uq+s+ou2ckce+eu");

constexpr Grid<256> kGridIq3Xxs = grid<256>(
    4, {4, 12, 20, 28, 36, 44, 52, 62},
    "accfcebchjzcecfchedchlmiccfhchcekgoegbcl+dtuflmcegtq+txuecvoqcfchcfcclbychhc+pcfchh+cgcojnql"
    "e+d+iestm++no+achcfcedj5ccdchh1ebichgbcnbnuhe+me+boyuk1++fclx2hchcvnfgcojlc1cfnvqps+3ptggm15"
    "sv+ivulocme++nupbqgr45+fl+bov++ndco+sxxigqx5o+ai+j3le+dix++p+mo+sqco3+a4+f+eg++g+b+f+r+io+sc"
    "cbsq+mk+k1fwnov+bq5cs++e");

constexpr Grid<512> kGridIq3S = grid<512>(
    4, {1, 3, 5, 7, 9, 11, 13, 15},
    "abbdcbbbcccbegfcdcccfchddbbbcebeddecehnefgbecbdddedegdcccndigedchcdgecncedlecdggdgpkcmcefgec"
    "pfldcorphccmcefneubbcebcccbchdcocdjgbcdcefhdghcogckdcbeggdkdkhddbdggbefrglcfcnchecevhdghcp+h"
    "ednc1cfchmergibcccbcccdcebchccdcnbdcdcgdeddedghyddkcfhckekdecdejcfchgolgjdhdezdhfjnblnicfk2e"
    "uenclf0hcccdhccfcdckgicchfcnqkeckgkcmzhefcebjcegoigfehrgenhclfkkntt+acncl+deggeddhhqkfcchgfg"
    "geucffekfpdgmfcfche+dcslbzmck+bzruyfllgzgegoeddmgfccfhj+agjkfgnxfbpnfmggdmkm+emtc+x+aco+xccm"
    "cvqqh3wsglfgimfp+vopodzuv1+jc+vedjcmcmgqhlpc2degdhrzydowegfy+kq+ax+h");

}  // namespace ggnb
