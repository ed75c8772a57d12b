# What `delta-hpc init` knows of each survey. Names are matched without regard to case.
#
#   signature  columns that identify the layout; the first preset whose columns are all there wins,
#              so Euclid's corrected shapes stand before its raw ones
#   position   with `redshift` or `z`, the files can be a `catalog`; without it, only `shapes`
#   id, shape  as in a config; where a list is given, the first column that exists is used
#   where      cuts and their reasons; a cut is left out if its column is not there
#   maybe      cuts that are printed as comments, because no primary source confirms them
#   needs      columns of cuts that must not be left out: without one the config does not load
#   weight     the column of weights as a neighbour, in the galaxies' files and in their randoms'
#   calibration  more keys of `shape`; a column that is not there stops the config from loading
#   required   `where`, or keys of `shape`, that only the user can fill in, and what to give
#   side       a pattern that finds the side of the periodic box, in Mpc/h, at the start of a file
#   notes      printed above the shape
#   lensed     patterns of columns that lensing changes, which are refused as properties

desi-redshifts-v2:
  title: DESI redshift catalog, DR2 and later
  signature: [TARGETID, Z_BEST, ZWARN_BEST]
  id: TARGETID
  position: {ra: TARGET_RA, dec: TARGET_DEC, redshift: Z_BEST}
  where:
    ZCAT_PRIMARY == true: one spectrum for each target
    Z_CONF == 3: passes the large-scale-structure cuts
    SPECTYPE_BEST == GALAXY: no stars or quasars

desi-redshifts:
  title: DESI redshift catalog (zall, zpix or redrock)
  signature: [TARGETID, Z, ZWARN, TARGET_RA]
  id: TARGETID
  position: {ra: TARGET_RA, dec: TARGET_DEC, redshift: Z}
  where:
    ZCAT_PRIMARY == true: one spectrum for each target
    ZWARN == 0: no warning from the redshift fit
    DELTACHI2 > 15: the LRG cut; BGS uses 40, and ELGs a cut on [OII] instead
    SPECTYPE == GALAXY: no stars or quasars
    OBJTYPE == TGT: no sky fibres
  maybe: [COADD_FIBERSTATUS == 0]
  shape: {e1: SHAPE_E1, e2: SHAPE_E2, frame: north-east, kind: shear}
  notes: [These are the Legacy Surveys' model fits. Round models have e1 = e2 = 0 and count as no shape.]
  lensed: ['fiber(tot)?flux_.*']

desi-clustering:
  title: DESI large-scale-structure clustering catalog, already cut
  signature: [TARGETID, RA, DEC, Z, WEIGHT_FKP]
  id: TARGETID
  position: {ra: RA, dec: DEC, redshift: Z}
  weight: WEIGHT

euclid-she-corrected:
  title: Euclid SHE, LensMC shapes with the additive correction
  signature: [SHE_LENSMC_E1_CORRECTED, SHE_LENSMC_E2_CORRECTED]
  position: &she-position
    ra: [SHE_LENSMC_RA, SHE_LENSMC_UPDATED_RA, RIGHT_ASCENSION, RA]
    dec: [SHE_LENSMC_DEC, SHE_LENSMC_UPDATED_DEC, DECLINATION, DEC]
  where:
    SHE_LENSMC_WEIGHT_CORRECTED > 0: measured
  shape:
    e1: SHE_LENSMC_E1_CORRECTED
    e2: SHE_LENSMC_E2_CORRECTED
    weight: [SHE_LENSMC_WEIGHT_CORRECTED, SHE_LENSMC_WEIGHT]
    frame: west-north
    kind: shear
  notes: &she-notes
    - CHECK THE FRAME. west-north is what LensMC itself uses, but it is not confirmed for delivered
    - catalogs, and one analysis negates e1. The run's frame check tests it on your data.

euclid-she:
  title: Euclid SHE, LensMC shapes
  signature: [SHE_LENSMC_E1, SHE_LENSMC_E2]
  position: *she-position
  where:
    SHE_LENSMC_WEIGHT > 0: measured
    SHE_LENSMC_SHEAR_WEIGHT > 0: measured
  shape:
    e1: SHE_LENSMC_E1
    e2: SHE_LENSMC_E2
    weight: [SHE_LENSMC_WEIGHT, SHE_LENSMC_SHEAR_WEIGHT]
    frame: west-north
    kind: shear
  notes: *she-notes
  lensed: ['she_.*(e1|e2|g1|g2|weight|flux|snr|mag|_re|size).*']

euclid-metacal:
  title: Euclid SHE, metacalibration shapes with the additive correction
  signature: [SHE_METACAL_E1_CORRECTED, SHE_METACAL_E2_CORRECTED]
  position:
    ra: [SHE_METACAL_RA, RIGHT_ASCENSION, RA]
    dec: [SHE_METACAL_DEC, DECLINATION, DEC]
  where:
    SHE_METACAL_WEIGHT_CORRECTED > 0: measured
  shape:
    e1: SHE_METACAL_E1_CORRECTED
    e2: SHE_METACAL_E2_CORRECTED
    weight: SHE_METACAL_WEIGHT_CORRECTED
    frame: null
  notes: [No source that we know of gives the frame or the response of these shapes.]

euclid-mer:
  title: Euclid MER final catalog
  signature: [OBJECT_ID, RIGHT_ASCENSION, DECLINATION, POSITION_ANGLE]
  position: {ra: RIGHT_ASCENSION, dec: DECLINATION}
  where:
    VIS_DET == 1: detected in VIS
    SPURIOUS_FLAG == 0: not an artefact
  maybe: ['DET_QUALITY_FLAG in [0, 1, 2, 3, 512, 513, 514, 515]']
  shape: {angle: POSITION_ANGLE, unit: deg, frame: north-east}
  notes: &mer-notes
    - CHECK THE FRAME. north-east holds for Q1, although the archive's column text is 90 degrees
    - away; later releases are not confirmed. The run's frame check tests it on your data.
    - These angles are not corrected for the PSF, and give no lensing response.
  lensed:
    - '(mer_|morph_)?(position_angle|ellipticity|semimajor_axis|kron_radius|segmentation_area|fwhm).*'
    - '(mer_)?(flux|mag_).*'
    - '.*sersic.*(angle|axis_ratio|radius).*'

euclid-mer-hats:
  title: Euclid Q1 merged catalog in the HATS layout
  signature: [OBJECT_ID, RA, DEC, MER_POSITION_ANGLE]
  position: {ra: RA, dec: DEC}
  where:
    MER_VIS_DET == 1: detected in VIS
    MER_SPURIOUS_FLAG == 0: not an artefact
  shape: {angle: MER_POSITION_ANGLE, unit: deg, frame: north-east}
  notes: *mer-notes

legacy:
  title: Legacy Surveys Tractor or sweep catalog, DR9 and later
  signature: [BRICKID, RA, DEC, SHAPE_E1, SHAPE_E2]
  position: {ra: RA, dec: DEC}
  where:
    BRICK_PRIMARY == true: each source once
    TYPE in [EXP, DEV, SER]: the models that have a shape
  maybe: [MASKBITS == 0]
  shape: {e1: SHAPE_E1, e2: SHAPE_E2, frame: north-east, kind: shear}
  lensed: ['shape(dev|exp)?_(r|e1|e2).*', '(ap|frac)?flux_.*']

legacy-dr8:
  title: Legacy Surveys Tractor or sweep catalog, DR8 and earlier
  signature: [BRICKID, RA, DEC, SHAPEDEV_E1, SHAPEEXP_E1]
  position: {ra: RA, dec: DEC}
  where:
    BRICK_PRIMARY == true: each source once
    TYPE == DEV: de Vaucouleurs fits; for discs use EXP with the SHAPEEXP columns
  shape: {e1: SHAPEDEV_E1, e2: SHAPEDEV_E2, frame: north-east, kind: shear}

des:
  title: DES Y3 metacalibration catalog
  signature: [RA, DEC, E_1, E_2, R11, R22]
  table: /catalog/unsheared
  position: {ra: RA, dec: DEC}
  where:
    WEIGHT > 0: measured
  shape: {e1: E_1, e2: E_2, weight: WEIGHT, frame: west-north}
  required:
    where: >-
      DES's selection, index/select, lies in another file and cannot be applied here. Save the
      selected rows as a catalog, and then delete this line
    response: >-
      a column of ((R11 + R22) / 2 + the selection's response) * (1 + m). The last two need DES's
      sheared catalogs and redshift bins, which cannot be read here
    c1: the weighted mean of e_1 over the selected rows
    c2: the same of e_2
  lensed: ['e_[12]', 'r(11|12|21|22)', 'snr', 'size_ratio']

kids-legacy:
  title: KiDS-Legacy lensfit catalog
  signature: [E1, E2, WEIGHT, TOMOBIN]
  position: &kids-position {ra: [ALPHA_J2000, RAJ2000], dec: [DELTA_J2000, DECJ2000]}
  where:
    WEIGHT > 0: measured
  shape: &kids-shape {e1: E1, e2: E2, weight: WEIGHT, frame: west-north, kind: shear}
  calibration:
    response:
      by: TOMOBIN
      edges: [1, 2, 3, 4, 5, 6, 7]
      m: [-0.023, -0.016, -0.011, 0.020, 0.030, 0.045]
      subtract_mean: true

kids-1000:
  title: KiDS-1000 lensfit catalog
  signature: [E1, E2, WEIGHT, Z_B, ALPHA_J2000]
  position: *kids-position
  where:
    WEIGHT > 0: measured
    SG_FLAG == 1: no stars
  shape: *kids-shape
  calibration:
    response:
      by: Z_B
      edges: [0.1001, 0.3001, 0.5001, 0.7001, 0.9001, 1.2001]  # KiDS's bins hold their upper edge
      m: [-0.009, -0.011, -0.015, 0.002, 0.007]
      subtract_mean: true

kids-other:
  title: KiDS lensfit catalog of another release
  signature: [E1, E2, WEIGHT, Z_B]
  position: *kids-position
  where:
    WEIGHT > 0: measured
  shape: *kids-shape
  required:
    response: "1 + m of this release: a column, or {by: Z_B, edges: [...], m: [...]}"
    c1: the additive bias of e1 in this release, or 0 if it is already subtracted
    c2: the same of e2
  lensed: ['e[12]', 'mag_(auto|gaap).*', '.*scalelength.*', '[ab]_world', 'theta_j2000', 'model_snratio']

hsc:
  title: HSC Y3 shape catalog
  signature: [I_RA, I_DEC, I_HSMSHAPEREGAUSS_E1]
  position: {ra: I_RA, dec: I_DEC}
  where:
    B_MODE_MASK == 1: outside the region with B modes
    HSC_Y3_ZBIN > 0: the cosmic shear sample; delete this to keep photometric redshifts under 0.3
  needs: [B_MODE_MASK]
  shape:
    e1: I_HSMSHAPEREGAUSS_E1
    e2: I_HSMSHAPEREGAUSS_E2
    weight: I_HSMSHAPEREGAUSS_DERIVED_WEIGHT
    frame: east-north
    kind: distortion
  calibration:
    c1: I_HSMSHAPEREGAUSS_DERIVED_SHEAR_BIAS_C1
    c2: I_HSMSHAPEREGAUSS_DERIVED_SHEAR_BIAS_C2
    response:
      rms_e: I_HSMSHAPEREGAUSS_DERIVED_RMS_E
      m: I_HSMSHAPEREGAUSS_DERIVED_SHEAR_BIAS_M
      selection:
        resolution: I_HSMSHAPEREGAUSS_RESOLUTION
        aperture_mag: I_APERTUREFLUX_10_MAG
        psf_moments: [I_SDSSSHAPE_PSF_SHAPE11, I_SDSSSHAPE_PSF_SHAPE22, I_SDSSSHAPE_PSF_SHAPE12]
  lensed: ['.*(hsmshaperegauss|hsm_regauss).*', '.*cmodel_(flux|mag).*']

rockstar:
  title: Rockstar or Consistent Trees halos
  signature: [X, Y, Z, 'A[x]', 'A[y]', 'A[z]']
  id: ID
  position: {x: X, y: Y, z: Z, unit: Mpc/h}
  side: '(?im)^#\s*(?:full )?box size\s*[:=]\s*(\d+\.?\d*) Mpc/h'
  maybe: [Np >= 300, num_p >= 300]
  shape: {axis: ['A[x]', 'A[y]', 'A[z]'], frame: x-y}
  notes: &halo-notes
    - Give the files of one snapshot. A halo whose axis is (0, 0, 0) stays as a neighbour.
  lensed: ['a\[[xyz]\].*']

ahf:
  title: AHF halos
  signature: [Xc, Yc, Zc, Eax, Eay, Eaz]
  id: ID
  position: {x: Xc, y: Yc, z: Zc, unit: kpc/h}
  maybe: [npart >= 300]
  shape: {axis: [Eax, Eay, Eaz], frame: x-y}
  notes: *halo-notes
  lensed: ['e[abc][xyz](_gas|_star)?']

any:
  lensed: ['(flux|mag|magnitude|size|ellipticity|axis_ratio|b_?over_?a|majax|minax|posang)', '[a-z][-_]?mag']
