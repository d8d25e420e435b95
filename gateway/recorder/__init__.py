"""The process that turns raw exchanges into session trees and writes them to the store."""
