help([==[

Description
===========
setuptools and pytest, to build and test PyTorch extensions with


More information
================
 - Homepage: (none)


Included extensions
===================
exceptiongroup-1.3.2, iniconfig-2.1.0, packaging-26.3, pluggy-1.6.0,
pygments-2.21.1, pytest-8.4.2, setuptools-80.9.0, tomli-2.5.0, typing-
extensions-4.16.0, wheel-0.45.1
]==])

whatis([==[Description: setuptools and pytest, to build and test PyTorch extensions with]==])
whatis([==[Homepage: (none)]==])
whatis([==[URL: (none)]==])
whatis([==[Extensions: exceptiongroup-1.3.2, iniconfig-2.1.0, packaging-26.3, pluggy-1.6.0, pygments-2.21.1, pytest-8.4.2, setuptools-80.9.0, tomli-2.5.0, typing-extensions-4.16.0, wheel-0.45.1]==])

local root = "@SITE@/prefix/software/fp8build-tools/1-Python-3.11-lab"

conflict("fp8build-tools")

if convertToCanonical(LmodVersion()) >= convertToCanonical("8.2.8") then
    extensions("exceptiongroup/1.3.2,iniconfig/2.1.0,packaging/26.3,pluggy/1.6.0,pygments/2.21.1,pytest/8.4.2,setuptools/80.9.0,tomli/2.5.0,typing-extensions/4.16.0,wheel/0.45.1")
end


depends_on("Python/3.11-lab")

prepend_path("CMAKE_PREFIX_PATH", root)
prepend_path("PATH", pathJoin(root, "bin"))
setenv("EBROOTFP8BUILDMINTOOLS", root)
setenv("EBVERSIONFP8BUILDMINTOOLS", "1")
setenv("EBDEVELFP8BUILDMINTOOLS", pathJoin(root, "easybuild", "fp8build-tools-1-Python-3.11-lab-easybuild-devel"))

prepend_path("EBPYTHONPREFIXES", root)
-- Built with EasyBuild version 5.4.1
setenv("EBEXTSLISTFP8BUILDMINTOOLS", "exceptiongroup-1.3.2,iniconfig-2.1.0,packaging-26.3,pluggy-1.6.0,pygments-2.21.1,pytest-8.4.2,setuptools-80.9.0,tomli-2.5.0,typing-extensions-4.16.0,wheel-0.45.1")
