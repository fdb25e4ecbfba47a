# Writes OUTPUT, which defines what sources.h declares, from the FILES under ROOT.
foreach(name ${FILES})
  file(READ "${ROOT}/${name}" text)
  string(APPEND entries "{\"${name}\", R\"source(${text})source\"},\n")
endforeach()
string(SHA256 hash "${entries}")
file(WRITE "${OUTPUT}" "#include \"host/sources.h\"
constexpr seqops::Source kAll[] = {\n${entries}};
constinit const std::span<const seqops::Source> seqops::kSources = kAll;
const char* const seqops::kSourcesHash = \"${hash}\";\n")
