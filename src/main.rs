fn main() -> std::process::ExitCode {
    nodegate::cli::main()
}
